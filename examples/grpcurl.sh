#!/bin/sh
# Transcribes a file with no Foretell code at all: examples/grpcurl.sh [HOST:PORT [FILE]]
set -eu
audio=$(base64 < "${2:-$(dirname "$0")/sample.ogg}" | tr -d '\n')
printf '{"audio": "%s"}' "$audio" |
    grpcurl -plaintext -d @ "${1:-127.0.0.1:50051}" foretell.v1.SpeechService/Transcribe
