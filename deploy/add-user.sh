#!/bin/sh
# The images' user. A new Docker volume takes its owner from the folder that it is mounted on.
set -eu
groupadd --gid 10001 millrace
useradd --uid 10001 --gid 10001 --create-home --no-log-init millrace
install -d -o millrace -g millrace /storage /cache /secrets/users /secrets/services /secrets/sandbox
