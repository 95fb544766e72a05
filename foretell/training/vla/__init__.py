"""Recipes for robot policies: training from demonstrations, and distillation for early exit."""
