"""Traces and slices are proxies: short jobs on one device that stand in for a full trial."""
