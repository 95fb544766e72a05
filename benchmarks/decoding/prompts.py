"""Prompts of eight kinds. Constants are chosen on `TUNING`, and the docs' figures come from `REPORT`."""

TUNING = {
    "explain": "Why is the sky blue during the day and red at sunset? Explain in detail.",
    "story": "Write a short story about a lighthouse keeper who finds a message in a bottle.",
    "list": "List ten tips for someone who is moving to a new city.",
    "code": "Write a Python function that merges two sorted lists, with a docstring and an example.",
    "arithmetic": "A train travels 180 km in 2 hours, then 120 km in 1 hour. Work out its average speed, "
    "step by step.",
    "letter": "Write an email to my landlord asking for the broken heating to be repaired.",
    "summary": "Summarise this report:\nThe city council met on Tuesday to discuss the new tram line. "
    "Residents of the harbour district said that construction noise had kept them awake for"
    " weeks, and shop owners reported fewer customers. The transport director apologised, "
    "and promised that night work would end in March. The council voted to set up a fund "
    "for affected businesses, and to publish a progress report every month.",
    "edit": "Add comments to this code:\ndef count_words(path):\n    counts = {}\n    for line in "
    "open(path):\n        for word in line.split():\n            counts[word] = "
    "counts.get(word, 0) + 1\n    return counts",
}

REPORT = {
    "explain": "How do vaccines train the immune system? Explain in detail.",
    "story": "Tell me a story about a robot that learns to bake bread.",
    "list": "Give me eight ideas for a rainy weekend with children, and describe each.",
    "code": "Write a Python class for a bank account with deposit and withdraw methods.",
    "arithmetic": "A shop sells pens at 3 dollars and notebooks at 5 dollars. Ana buys 4 pens and 6 "
    "notebooks and pays with 50 dollars. Work out her change, step by step.",
    "letter": "Write a cover letter for a job as a gardener in a botanical garden.",
    "summary": "Summarise this article:\nResearchers who tagged forty sea turtles off the coast of "
    "Ghana found that the animals swim much further than was thought. Some crossed the "
    "Atlantic and returned within two years. Their routes pass through busy fishing "
    "grounds, where many turtles are caught in nets. The team wants seasonal limits on "
    "fishing along those routes, and plans to tag another hundred turtles next spring.",
    "edit": "Correct the grammar of this text:\nLast summer me and my brother goes to the mountains."
    " We was walking for six hours before we finds the cabin. The weather were cold, but "
    "the views was so beautiful that nobody complain. In the evening we cooks soup and "
    "plays cards until the fire go out.",
}
