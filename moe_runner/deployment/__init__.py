"""A model served on a group of chips: its operators, expert placement, work items and memory."""
