"""The option `prompt_cache`: a copy on disk of vLLM's prefix cache.

It knows no kind of cache. Whatever block vLLM gives a hash is written, and a block that is read
back gets its hash again, so that vLLM finds it in the usual way. A KV connector would instead have
to repeat the rules of windows and of recurrent states.
"""
