#!/usr/bin/env bash
# What the Arm, firmware, C++ and browser tests need, on Debian or Ubuntu.
set -euo pipefail
missing=()
command -v g++ >/dev/null || missing+=(g++)
command -v aarch64-linux-gnu-g++ >/dev/null || missing+=(g++-aarch64-linux-gnu)
command -v arm-linux-gnueabihf-gcc >/dev/null || missing+=(gcc-arm-linux-gnueabihf libc6-dev-armhf-cross)
command -v qemu-aarch64 >/dev/null || missing+=(qemu-user)
command -v arm-none-eabi-gcc >/dev/null || missing+=(gcc-arm-none-eabi)
[ -e /usr/include/newlib/stdio.h ] || missing+=(libnewlib-arm-none-eabi)
command -v qemu-system-arm >/dev/null || missing+=(qemu-system-arm)
command -v make >/dev/null || missing+=(make)
command -v chromium >/dev/null || missing+=(chromium)
sudo=$([ "$(id -u)" = 0 ] || echo sudo)
# Ubuntu's usual mirrors have no packages for Arm.
if ! command -v aarch64-linux-musl-gcc >/dev/null && grep -qx ID=debian /etc/os-release; then
  $sudo dpkg --add-architecture arm64
  missing+=(musl-dev:arm64)
fi
[ ${#missing[@]} -gt 0 ] || exit 0
$sudo apt-get update -qq
$sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
