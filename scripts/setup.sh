# Shared by the scripts here and by .ci/run, which set $root to the checkout first.
venv=$root/.venv

# Installs the project into .venv, with the extra named in $1 if any, unless that is done already.
install_project() {
    local extra=${1:-} python=${PYTHON:-python3}
    # A .venv holds absolute paths, so it is of no use once its Python or the checkout has moved.
    if [[ ! -x $venv/bin/python ]] || ! grep -qsF "$venv" "$venv/bin/pip"; then
        if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
            echo "Error: phi-qnn needs Python 3.11 or later. Install it, and name it in" \
                "the variable PYTHON if it is not python3." >&2
            exit 1
        fi
        "$python" -m venv --clear "$venv" >&2
    fi
    if ! cmp -s "$root/pyproject.toml" "$venv/installed$extra"; then
        echo "Installing phi-qnn into $venv. The first time takes some minutes." >&2
        (cd "$root" && "$venv/bin/python" -m pip install --quiet --editable ".${extra:+[$extra]}" >&2)
        cp "$root/pyproject.toml" "$venv/installed$extra"
        cp "$root/pyproject.toml" "$venv/installed"
    fi
}

# The phone tests talk to a stand-in phone through the real adb.
install_adb() {
    command -v adb >/dev/null && return
    local as_root=(env DEBIAN_FRONTEND=noninteractive)
    ((EUID == 0)) || as_root=(sudo "${as_root[@]}")
    echo "Installing adb, which the phone tests need." >&2
    { "${as_root[@]}" apt-get update -qq && "${as_root[@]}" apt-get install -qq -y adb; } >&2 ||
        echo "Cannot install adb here. The phone tests fail until it is on PATH." >&2
}
