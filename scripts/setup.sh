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
        need python3-venv "$python" -c 'import ensurepip'
        need libatomic1 "$python" -c 'import ctypes; ctypes.CDLL("libatomic.so.1")'
        "$python" -m venv --clear "$venv" >&2
    fi
    if ! cmp -s "$root/pyproject.toml" "$venv/installed$extra"; then
        echo "Installing phi-qnn into $venv. The first time takes some minutes." >&2
        (cd "$root" && "$venv/bin/python" -m pip install --quiet --editable ".${extra:+[$extra]}" >&2)
        cp "$root/pyproject.toml" "$venv/installed$extra"
        cp "$root/pyproject.toml" "$venv/installed"
    fi
}

# need PACKAGE CHECK...: installs a Debian package if the check fails and this user may.
need() {
    "${@:2}" &>/dev/null && return
    local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -y)
    ((EUID == 0)) || apt=(sudo "${apt[@]}")
    echo "Installing the system package $1." >&2
    { command -v apt-get >/dev/null && "${apt[@]}" update && "${apt[@]}" install "$1"; } >&2 ||
        echo "Cannot install $1 here. Install it with this system's package manager." >&2
}
