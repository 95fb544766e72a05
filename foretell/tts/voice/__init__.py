"""Small voices of our own: a speech language model over Mimi's codes, which knows a fixed list of words."""
