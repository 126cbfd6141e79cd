#!/bin/sh
# Make sure that nginx is installed: the tests put a real one before the SuperLink.
set -eu
PATH="$PATH:/usr/sbin:/usr/local/sbin"

if command -v nginx >/dev/null; then
    exit 0
fi
if [ "$(id -u)" -ne 0 ] || ! command -v apt-get >/dev/null; then
    echo "The Flower tests need nginx 1.20 or later. Install it, then run them again:" >&2
    echo "  sudo apt-get install nginx     (macOS: brew install nginx)" >&2
    exit 1
fi

# Debian's package would start a web server on port 80, unless this file forbids it.
if [ ! -e /usr/sbin/policy-rc.d ]; then
    trap 'rm -f /usr/sbin/policy-rc.d' EXIT
    printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d
    chmod +x /usr/sbin/policy-rc.d
fi
apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends nginx
