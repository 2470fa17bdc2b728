# shellcheck shell=bash
# What all the parts of scripts/test share. It is sourced from the repository root, and exports what it defines.
tools="$PWD/target/tools"
conda=$(command -v micromamba || command -v mamba || command -v conda || true)
export tools conda
mkdir -p "$tools"

as_root() { if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi; }

# apt-get install, one part at a time.
apt_install() {
    (
        flock 9
        as_root apt-get update -qq || true
        as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@"
    ) 9>target/tools/apt.lock
}

# Installs Debian's package for each program that is missing. The two have the same name.
need_programs() {
    local program missing=()
    for program; do command -v "$program" >/dev/null || missing+=("$program"); done
    [ ${#missing[@]} = 0 ] || apt_install "${missing[@]}"
}

# A narrower selection would give dependencies other features, and so build them all again.
build_workspace() { cargo build --locked --workspace --all-targets; }

can_build_for_cuda() { command -v nvcc >/dev/null && [ -e /dev/nvidiactl ]; }

# snippets LANGUAGE PAGE prints the page's code in that language.
snippets() { sed -n "/^\`\`\`$1\b/,/^\`\`\`\$/{/^\`\`\`/!p;}" "$2"; }

export -f snippets as_root apt_install need_programs build_workspace can_build_for_cuda

any_exists() {
    local file
    for file; do [ ! -e "$file" ] || return 0; done
    return 1
}

# Unless a driver is named, or there is a GPU and a Vulkan driver.
needs_lavapipe() {
    [ -z "${VK_DRIVER_FILES:-}${VK_ICD_FILENAMES:-}" ] &&
        ! { any_exists /dev/dri/renderD* /dev/nvidiactl && any_exists {/etc,/usr/share}/vulkan/icd.d/*.json; }
}

# Mesa's software driver. conda-forge's has cooperative matrices, so it can run the `matrix` kernels too.
install_lavapipe() {
    local mirror
    if [ -n "$conda" ]; then
        [ -d "$tools/lavapipe/share/vulkan" ] ||
            "$conda" create -q -y -p "$tools/lavapipe" --override-channels -c conda-forge mesa-lavapipe=26.2.3
        PATH="$PATH:/sbin" ldconfig -p | grep 'libvulkan\.so\.1' >/dev/null || apt_install libvulkan1
    elif ! command -v apt-get >/dev/null ||
        dpkg --compare-versions "$(dpkg-query -W -f '${Version}' mesa-vulkan-drivers 2>/dev/null)" ge 25; then
        return
    elif grep -qx VERSION_CODENAME=bookworm /etc/os-release; then
        # Debian 12's own Mesa ends long loops early, and tilefold refuses it.
        as_root apt-get update -qq || true
        # shellcheck disable=SC2016
        mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Codename: bookworm' 'Origin: Debian' | sed -n 1p)
        echo "deb $mirror bookworm-backports main" | as_root tee /etc/apt/sources.list.d/tilefold-backports.list
        apt_install -t bookworm-backports libvulkan1 mesa-vulkan-drivers
    else
        apt_install libvulkan1 mesa-vulkan-drivers
    fi
}

# A Vulkan driver where there is no GPU, and NVRTC.
install_drivers() {
    [ "$(uname)" = Linux ] || return 0
    if needs_lavapipe; then install_lavapipe; fi
    [ -d "$tools/nvrtc/nvidia" ] || python3 -m pip install -q --target "$tools/nvrtc" nvidia-cuda-nvrtc==13.0.88
}

# Points the environment at what was installed, and makes its absence a failure.
use_drivers() {
    local required=core
    if [ "$(uname)" = Linux ]; then
        export XDG_RUNTIME_DIR="${XDG_RUNTIME_DIR:-$PWD/target}"
        export MESA_SHADER_CACHE_DIR="${MESA_SHADER_CACHE_DIR:-$PWD/target/shader-cache}"
        export LD_LIBRARY_PATH="$tools/nvrtc/nvidia/cu13/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
        required+=,nvrtc
        if needs_lavapipe && [ -n "$conda" ]; then
            VK_DRIVER_FILES=$(echo "$tools"/lavapipe/share/vulkan/icd.d/*.json)
            export VK_DRIVER_FILES
            required+=,matrix
        fi
    fi
    export TILEFOLD_REQUIRE="${TILEFOLD_REQUIRE:-$required}"
}
