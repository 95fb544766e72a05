"""A trained drafter for a speech model: one recurrent MLP on the model's hidden state."""
