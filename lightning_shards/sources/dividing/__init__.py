"""Holdouts for which records are compared with each other: folds, and the latest."""
