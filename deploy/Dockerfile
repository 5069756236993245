# From the repository's root: docker build -f deploy/Dockerfile -t tollbook .
#
# The image has no embedded ClickHouse. Give it --clickhouse, or mount a copy of
# libchdb.so and name it in TOLLBOOK_LIBCHDB.

FROM golang:1.26-trixie AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
RUN CGO_ENABLED=0 go build -trimpath -o /tollbook ./cmd/tollbook

# The binary needs glibc's loader, even without cgo. curl is for health checks.
FROM debian:trixie-slim
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates curl && rm -rf /var/lib/apt/lists/* \
    && install -d -o 65532 -g 65532 -m 0700 /var/lib/tollbook
COPY --from=build /tollbook /usr/local/bin/tollbook
ENV TOLLBOOK_DATA=/var/lib/tollbook/data
ENV TOLLBOOK_LISTEN=:8080
ENV TOLLBOOK_ADMIN=:8081
USER 65532:65532
VOLUME /var/lib/tollbook
EXPOSE 8080 8081
ENTRYPOINT ["tollbook"]
CMD ["serve"]
