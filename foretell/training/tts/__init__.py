"""Recipes for speech generation: the demonstration voice, and a drafter for any speech model."""
