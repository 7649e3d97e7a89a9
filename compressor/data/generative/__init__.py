"""Calibration and evaluation samples for generative models: text, chats, text pairs and speech."""
