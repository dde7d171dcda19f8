# `docker build .` needs only Docker. `make image` takes the short way, through
# the prebuilt stage, where Go is installed.

FROM scratch AS base
USER 65532:65532
# The usual loopback addresses would be out of reach of a published port.
ENV PATH=/usr/local/bin SHARDPROXY_LISTEN=:5672 SHARDPROXY_ADMIN=:15680
EXPOSE 5672 15680 7946 7946/udp
ENTRYPOINT ["shardproxy"]
CMD ["run"]

# Its context is a folder that holds the image's files.
FROM base AS prebuilt
COPY . /

FROM golang:1.26 AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
ARG VERSION=devel
RUN make image-files VERSION="$VERSION"

FROM base
COPY --from=build /src/dist/image/ /
