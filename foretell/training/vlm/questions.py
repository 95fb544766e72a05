"""What the target is asked about each training picture. The drafter learns the style of its answers."""

import random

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


def sample_questions(rng: random.Random, num_images: int) -> list[str]:
    """Seven questions, with every kind among them. Short answers are cheap, so they are asked for too."""
    counts = ((_DESCRIBE, 2), (_ENUMERATE, 1), (_REASON, 2), (_WRITE, 1), (_BRIEF, 1))
    questions = [question for kind, count in counts for question in rng.sample(kind, count)]
    if num_images > 1:
        questions[::3] = rng.sample(_COMPARE, len(questions[::3]))
    return [question.format(rng.choice(_PICTURE)) for question in questions]
