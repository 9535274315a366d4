"""From the settings that a user asked for to the plan that a run follows."""
