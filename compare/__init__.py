"""Accuracy figures and reports."""
