"""The Newton loop, its statuses, and the rule that differentiates its result."""
