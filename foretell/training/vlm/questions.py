"""What the target is asked about each training picture. The drafter learns the style of its answers."""

from random import Random
from typing import Any, NamedTuple

_PICTURE = ("this image", "the image", "this picture", "the picture", "this photo", "this scene", "the scene")

_DESCRIBE = (
    "Describe {}.",
    "Describe {} in detail.",
    "Can you describe {}?",
    "Please describe {} in as much detail as you can.",
    "Give a detailed description of {}.",
    "Provide a thorough description of {}, including the background.",
    "Describe {} for someone who cannot see it.",
    "Write a paragraph about {}.",
    "Explain what {} shows.",
    "Analyze {} in a comprehensive and detailed manner.",
    "What do you see in {}? Be thorough.",
    "Describe what is happening in {}.",
    "Describe the composition, colors and lighting of {}.",
    "Describe the foreground and the background of {}.",
    "Describe the setting and the mood of {}.",
    "Describe the people or animals in {} and what they are doing.",
)
_ENUMERATE = (
    "List the objects in {}.",
    "List all the objects you can see in {} and where they are.",
    "What objects are in {}? Describe each one.",
    "Make a numbered list of the main things in {}, with their colors.",
    "What are the key elements of {}?",
    "Give five facts about {}.",
    "Describe {} as bullet points.",
    "Describe the spatial layout of {}, from left to right.",
    "What colors are in {}, and where?",
    "Write three questions about {} and answer them.",
)
_REASON = (
    "What is happening in {}? Explain in detail.",
    "Where might {} have been taken? Explain your reasoning.",
    "What might happen next in {}, and why?",
    "What can be inferred from {}? Explain step by step.",
    "Is there anything unusual in {}? Explain why.",
    "Are there any hazards in {}? What precautions should be taken?",
    "What time of day and season is it in {}? How can you tell?",
    "What is the main subject of {}, and why is it interesting?",
    "What should someone consider when visiting the place in {}?",
    "How could a photographer improve {}?",
    "What emotions does {} convey, and how?",
    "What are the possible uses of the things in {}?",
    "How would a robot move safely through {}?",
)
_WRITE = (
    "Write a short story about {}.",
    "Write a story inspired by {}.",
    "Tell me a long story based on {}.",
    "Write a news report about {}.",
    "Write a poem about {}.",
    "Write a blog post about {}.",
    "Write an advertisement based on {}.",
    "Write a letter to a friend describing {}.",
)
_BRIEF = (
    "Describe {} briefly.",
    "Describe {} in one sentence.",
    "Write a caption for {}.",
    "What is in {}?",
    "What is happening in {}?",
    "What do you see in {}?",
    "Summarize {}.",
    "Write alt text for {}.",
    "Tell me about {}.",
    "How many people are in {}, and what are they wearing?",
    "What is the weather like in {}?",
    "Is there any text in {}? What does it say?",
)
_COMPARE = (
    "Describe these images.",
    "Describe each image in detail.",
    "What are the differences between these pictures?",
    "What do these images have in common? Explain.",
    "These are frames of a video. Describe what happens.",
)
_ASK_FOR_JSON = (
    "Describe {} as JSON.",
    "List the objects in {} as JSON, with a name, a color and a position for each.",
    "Answer in JSON: what is the subject of {}, what is the setting, and what is happening?",
    "Give a JSON object with a title, a description and tags for {}.",
    "Make a table of the things in {} and their colors.",
)
_FOLLOW_UP = (
    "Tell me more.",
    "Can you give more detail?",
    "What else can you see? Describe it.",
    "Why do you think so? Explain.",
    "Describe the background in more detail.",
    "Summarize that in two sentences.",
    "Now list the main objects.",
    "Rewrite that for a child.",
    "What could have happened just before this? Explain.",
    "Are you sure? Look again, and explain what you see.",
    "Turn that into a short story.",
    "Describe the colors.",
    "What is on the left, and what is on the right?",
    "Is it safe there? Why or why not?",
    "What advice would you give to someone there?",
)

_PAGE = ("this document", "the document", "this page", "this image", "the image", "this scan")
_READ = (
    "Read {}.",
    "Transcribe the text in {}.",
    "What does {} say?",
    "Convert {} to Markdown.",
    "Extract all the text from {}, line by line.",
    "List the items and the numbers in {}.",
    "Put the contents of {} in a table.",
    "Describe {} in detail.",
    "Summarize {}.",
    "Extract the main fields of {} as JSON.",
)
_LOOK_UP = (
    "What is the date?",
    "What is the total amount?",
    "Who issued it?",
    "What is the address?",
    "What is the phone number?",
    "What is the reference number?",
    "What is the first line?",
    "What is the last item, and its price?",
    "What kind of document is it? Explain.",
)
_EXTRACT = ("Extract the fields of {}.", "Read {}.", "What does {} say?", "Fill in the fields from {}.")
_FILL_IN = ("Describe {}.", "Analyze {}.", "What is in {}?", "Fill in the fields for {}.")

_STRING, _NUMBER, _INTEGER, _BOOLEAN = ({"type": name} for name in ("string", "number", "integer", "boolean"))
_SCHEMAS = 30  # of each kind. A grammar is slow to compile for the first time.


def _object(**properties: object) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _array(items: object) -> dict[str, Any]:
    return {"type": "array", "items": items, "maxItems": 5}


# Each field's names, and its types.
_PAGE_FIELDS = {
    "company store merchant vendor name title": [_STRING],
    "date date issued": [_STRING],
    "address address location": [_STRING],
    "phone number invoice_number time currency heading summary": [_STRING],
    "items products": [_array(_STRING), _array(_object(name=_STRING, quantity=_INTEGER, price=_NUMBER))],
    "total total amount tax subtotal": [_STRING, _NUMBER],
}
_PHOTO_FIELDS = {
    "caption description summary title": [_STRING],
    "setting location subject activity mood": [_STRING],
    "objects items tags colors": [_array(_STRING), _array(_object(name=_STRING, color=_STRING))],
    "people count vehicles animals": [_INTEGER],
    "indoors outdoors has_text safe": [_BOOLEAN],
    "time_of_day": [_STRING, {"enum": ["day", "night", "unknown"]}],
    "reason details explanation": [_STRING],
}


class Question(NamedTuple):
    text: str
    schema: dict[str, Any] | None = None


class Questions(NamedTuple):
    openings: list[Question]
    """Each starts a conversation of its own."""
    follow_ups: list[Question]
    """Each follows the answer to the first opening."""


def about_photos(rng: Random, num_images: int) -> Questions:
    """Every kind of question is among them. Short answers are cheap, so they are asked for too."""
    counts = ((_DESCRIBE, 2), (_ENUMERATE, 2), (_REASON, 2), (_WRITE, 2), (_BRIEF, 1), (_ASK_FOR_JSON, 1))
    texts = [text for kind, count in counts for text in rng.sample(kind, count)]
    if num_images > 1:
        texts[::4] = rng.sample(_COMPARE, len(texts[::4]))
    rng.shuffle(texts)
    openings = [Question(text.format(rng.choice(_PICTURE))) for text in texts]
    return Questions(openings, [*map(Question, rng.sample(_FOLLOW_UP, 2))])


def about_photo_fields(rng: Random) -> Questions:
    texts = [rng.choice(_FILL_IN).format(rng.choice(_PICTURE)) for _ in range(6)]
    openings = [Question(text, _sample_schema(rng, _PHOTO_FIELDS)) for text in texts]
    return Questions(openings, [Question(rng.choice(_FOLLOW_UP))])


def about_document(rng: Random) -> Questions:
    openings = [Question(text.format(rng.choice(_PAGE))) for text in rng.sample(_READ, 2)]
    for text in rng.sample(_EXTRACT, 4):
        openings.append(Question(text.format(rng.choice(_PAGE)), _sample_schema(rng, _PAGE_FIELDS)))
    rng.shuffle(openings)
    return Questions(openings, [*map(Question, rng.sample(_LOOK_UP, 2))])


def _sample_schema(rng: Random, fields: dict[str, Any]) -> dict[str, Any]:
    """An object of three to five of the fields, in their order."""
    rng = Random(rng.randrange(_SCHEMAS))
    chosen = rng.sample(list(fields), rng.randint(3, 5))
    return _object(
        **{rng.choice(names.split()): rng.choice(fields[names]) for names in fields if names in chosen}
    )
