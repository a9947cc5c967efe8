"""One GGUF file for llama.cpp, with a Modelfile for Ollama."""
