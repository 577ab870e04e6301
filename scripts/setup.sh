# Sourced by demo.sh and test.sh, from the root of the checkout.

as_root() {
    if (( EUID == 0 )); then "$@"; else sudo "$@"; fi
}

# install_system_packages NAME...: install those that are missing.
install_system_packages() {
    local name missing=()
    if ! command -v apt-get >/dev/null; then
        echo "No apt-get here. If the next step fails, install the equivalents of: $*" >&2
        return
    fi
    for name in "$@"; do
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$name" 2>/dev/null) == installed ]] ||
            missing+=("$name")
    done
    # Container images drop the package lists, from which the rig learns its mirror.
    if (( ${#missing[@]} )) || [[ -z $(apt-get indextargets) ]]; then
        as_root apt-get -qq update
    fi
    (( ${#missing[@]} )) || return 0
    echo "Installing ${missing[*]}" >&2
    as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get -qq install -y --no-install-recommends "${missing[@]}" >&2
}

# install_project [EXTRAS]: install the checkout into .venv, rebuild rtvm, and put both on PATH.
install_project() {
    [[ -x .venv/bin/pip ]] || "${PYTHON:-python3}" -m venv .venv
    echo "Installing tvmdeploy into .venv" >&2
    .venv/bin/pip install --quiet --editable ".${1:+[$1]}"
    export PATH=$PWD/.venv/bin:$PATH
}
