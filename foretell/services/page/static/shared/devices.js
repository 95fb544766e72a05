// The microphone and the camera.

export async function openDevice(name, constraints) {
  if (!navigator.mediaDevices) throw new Error(`The browser offers the ${name} only over HTTPS or on localhost.`);
  try {
    return await navigator.mediaDevices.getUserMedia(constraints);
  } catch (error) {
    const causes = {
      NotAllowedError: `The ${name} is denied. Allow it in the browser's settings for this site.`,
      NotFoundError: `There is no ${name}.`,
    };
    throw new Error(causes[error.name] ?? `The ${name} cannot be opened: ${error.message}`);
  }
}

export function closeDevice(stream) {
  for (const track of stream?.getTracks() ?? []) track.stop();
}
