FROM debian:bookworm-slim AS data
RUN for page in $(seq 100); do echo "page-$page $((page * 37 % 101))"; done > /visits.txt

FROM debian:bookworm-slim
WORKDIR /app
COPY --from=data /visits.txt .
