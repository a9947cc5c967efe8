from outgrow.llm.data.corpus import TokenCache as TokenCache  # SHIM
