"""The memory-efficient path. Imports run one way: plan, part, node, schedules, ops."""
