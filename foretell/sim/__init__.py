"""Meta-World, as a robot to train on and to try policies with. It needs the extra `sim`, and no torch."""
