"""Rank-aware ignite handlers and metrics, each with one concern."""
