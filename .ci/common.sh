# Sourced first by each script in this folder.
set -euo pipefail
cd "$(dirname "$0")/.."
export ORT_DISABLE_TELEMETRY=1
unset PYTHONDONTWRITEBYTECODE # or each process that a test starts would compile the source again

# Where a script keeps the environment that it sets up.
environment=${XDG_CACHE_HOME:-$HOME/.cache}/fusewright-ci/$(basename "$0")

# Prints a list from the [project] table of pyproject.toml, an item on each line.
project() {
    python3 -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['$1'], sep='\n')"
}

python_version() {
    python3 -c "import sysconfig; print(sysconfig.get_python_version())"
}

# The exit status of a script that cannot run on this machine, as opposed to one whose tests fail.
UNAVAILABLE=77

# unavailable REASON
unavailable() {
    echo "$0 did not run: $1" >&2
    exit $UNAVAILABLE
}

# What it takes to emulate another system.
require_host() {
    [[ $(uname -sm) == "Linux x86_64" ]] || unavailable "it needs x86-64 Linux"
    command -v micromamba >/dev/null || unavailable "it needs micromamba"
}

# apt_install PACKAGE...
apt_install() {
    { apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends "$@"; } >/dev/null
}

# conda_create FOLDER ARGUMENT...
conda_create() {
    micromamba create -q -y --override-channels -c conda-forge -p "$@"
}

# set_up_once FUNCTION: calls it to fill $environment, unless that was done for the same script and dependencies.
set_up_once() {
    local recipe
    recipe=$({ python_version && project dependencies && cat .ci/common.sh && declare -f "$1"; } | sha256sum)
    if [[ ! -f $environment/recipe || $(<"$environment/recipe") != "$recipe" ]]; then
        rm -rf "$environment"
        mkdir -p "$environment"
        "$1"
        echo "$recipe" >"$environment/recipe"
    fi
}

# foreign_python CONDA_PLATFORM [CONDA_PACKAGE]...: puts another system's Python in $environment/python.
# It has the version of this system's, so that bytecode can be compiled here, at full speed.
foreign_python() {
    conda_create "$environment/python" --platform "$1" "python=$(python_version)" "${@:2}" ||
        unavailable "found no Python $(python_version) for $1"
}

# foreign_wheels SITE_PACKAGES PIP_ARGUMENT...: gives that Python the dependencies, pytest, and what is asked for.
foreign_wheels() {
    python3 -m pip install -q --target "$environment/python/$1" --only-binary=:all: $(project dependencies) pytest "${@:2}"
}
