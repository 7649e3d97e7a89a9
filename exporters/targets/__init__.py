"""Deployment targets and their rewrites: Q/DQ pairs, kernel fusion and float16."""
