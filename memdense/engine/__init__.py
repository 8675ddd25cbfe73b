"""The memory-efficient path. Imports run one way: plan, part, job, schedules, ops."""
