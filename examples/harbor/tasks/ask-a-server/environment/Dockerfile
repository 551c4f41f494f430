FROM debian:bookworm-slim
COPY --chmod=755 start.sh server.pl /usr/local/bin/
WORKDIR /app
ENTRYPOINT ["start.sh"]
