"""The recipe for a vision-language model's EAGLE drafter."""
