FROM debian:bookworm-slim
WORKDIR /app
COPY <<'END' orders.json
[{"id": 1, "amount": 12}, {"id": 2, "amount": 30}, {"id": 3, "amount": 58}]
END
