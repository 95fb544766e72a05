"""The conversation that the decoder's int8 weights are rounded for. A model wrote it."""

from foretell.vlm.family import Turn

CONVERSATION = (
    Turn("user", ["Describe this image in detail."]),
    Turn(
        "assistant",
        [
            "The image shows a busy kitchen with white cabinets and a wooden table. In the foreground, a "
            "woman wearing a blue shirt is holding a plate, while two children sit on the left and appear "
            "to be laughing. There is a window in the background, suggesting a sunny day.\n\n"
            "### Objects:\n1. **Dog**: It lies near the door.\n"
            '- A sign on the wall reads "OPEN 24 HOURS".'
        ],
    ),
    Turn("user", ["What does the receipt say? Answer in JSON."]),
    Turn("assistant", ['{"shop": "Green Market Ltd", "date": "17/03/2019", "total": 8.65, "paid": true}']),
)
