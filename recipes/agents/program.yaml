# An agent written against the `openai` package, which rewrites its history as it goes.
extends: calculator.yaml
reward: null
agents: {default: {tools: [], program: program.py:play, max_turns: 6}}
requirements: [openai]
