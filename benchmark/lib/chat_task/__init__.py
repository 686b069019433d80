"""Helpers of chat_rule.py."""
