from outgrow.llm.run.steps import learning_rate as learning_rate  # SHIM
