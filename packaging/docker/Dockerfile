# From the root of the checkout: docker build -f packaging/docker/Dockerfile -t larch .

FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo install --locked --root /out --path broker --target-dir target \
    && cargo install --locked --root /out --path client --target-dir target

FROM debian:bookworm-slim
RUN groupadd --gid 9092 larch \
    && useradd --uid 9092 --gid 9092 --home-dir /var/lib/larch --shell /usr/sbin/nologin larch \
    && install -d -o larch -g larch -m 750 /var/lib/larch
COPY --from=build /out/bin/ /usr/local/bin/
COPY packaging/docker/larch.toml /etc/larch/larch.toml
USER 9092:9092
VOLUME /var/lib/larch
EXPOSE 9092 9094 9644
HEALTHCHECK --interval=5s --start-period=60s CMD ["bash", "-c", \
    "exec 3<>/dev/tcp/127.0.0.1/9644 && printf 'GET /readyz HTTP/1.0\\r\\n\\r\\n' >&3 && grep -q '^ready$' <&3"]
CMD ["larch-broker", "--config", "/etc/larch/larch.toml"]
