"""The `modelserver` command.

Its parts form layers, and each imports only those below it:

    main
    commands | entrypoints
    local | explanation | kubectl
    manifests | running
    ollama_store
    terminal
"""
