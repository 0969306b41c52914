"""Answers from the prior alone: plan, explain, shape, predict, replay and export."""
