FROM debian:bookworm-slim
RUN useradd --create-home ada
USER ada
WORKDIR /home/ada
RUN <<'END'
set -e
mkdir keys
touch keys/mail.key keys/web.key keys/README
chmod 644 keys/*
END
