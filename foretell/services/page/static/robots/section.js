import { Panel } from "../shared/panel.js";

export const panel = new Panel("vla");
