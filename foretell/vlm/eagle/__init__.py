"""The drafter that is trained on the target's hidden features."""
