#!/bin/sh
# Create .venv with the Python version in .python-version, unless it has that version already.
# If PYTHON is set, it is the only interpreter that is tried, and a .venv made from another one is replaced.
set -eu
version=$(cat .python-version)

# Succeed if the interpreter $1 runs and has the required version. A pyenv shim can exist and still fail to run.
has_required_version() {
    [ "$("$1" -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null)" = "$version" ]
}

# Print the installation directory of the interpreter $1, which a virtual environment shares with its base.
get_base_prefix() {
    "$1" -c 'import os, sys; print(os.path.realpath(sys.base_prefix))'
}

# Print the first interpreter with the required version: on PATH, then from pyenv, then from uv.
find_interpreter() {
    for candidate in "python$version" python3 python \
        "$(pyenv prefix "$version" 2>/dev/null)/bin/python$version" \
        "$(uv python find --system "$version" 2>/dev/null)"; do
        if has_required_version "$candidate"; then
            echo "$candidate"
            return
        fi
    done
    cat >&2 <<MESSAGE
pagecast needs Python $version, which was not found on PATH, in pyenv or in uv. Install it with one of:
    uv python install $version
    pyenv install $version
    brew install python@$version
    apt install python$version-venv
Or name an interpreter: make PYTHON=/path/to/python$version
MESSAGE
    return 1
}

if [ -n "${PYTHON:-}" ] && ! has_required_version "$PYTHON"; then
    echo "PYTHON=$PYTHON is not a Python $version interpreter. Name one, or unset PYTHON to search for one." >&2
    exit 1
fi

if has_required_version .venv/bin/python && [ -x .venv/bin/pip ]; then
    if [ -z "${PYTHON:-}" ] || [ "$(get_base_prefix "$PYTHON")" = "$(get_base_prefix .venv/bin/python)" ]; then
        [ -e .venv/created ] || touch .venv/created
        exit 0
    fi
fi

interpreter=${PYTHON:-$(find_interpreter)}
echo "Creating .venv with $interpreter."
rm -rf .venv
"$interpreter" -m venv .venv
touch .venv/created
