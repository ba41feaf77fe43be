"""Plans a call once and runs the plan. Nothing here knows any one op."""
