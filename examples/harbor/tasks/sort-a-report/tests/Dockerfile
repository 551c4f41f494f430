FROM debian:bookworm-slim
COPY test.sh expected.txt /tests/
