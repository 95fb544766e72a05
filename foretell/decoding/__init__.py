"""The one decode loop: draft a tree, verify it in one pass, accept a path, commit its KV rows."""
