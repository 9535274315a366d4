# A method's own defaults are in its class's `default_settings`, and always apply.
format: 1
description: What suits each method, and nothing else. The same as no preset.
rules: []
