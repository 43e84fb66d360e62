/* Arguments and results of the calls on Ceph clients. */
#pragma once

#include "iserd/core.h"

#define ISERD_CEPH_ID_MAX 64

/* What names an image, or a snapshot, for as long as it exists. The texts are padded with NULs. */
struct iserd_ceph_image {
	uint64_t size;
	int64_t pool, data_pool;
	uint64_t snapshot; /* 0 for the image itself */
	uint8_t cluster[ISERD_CEPH_ID_MAX], id[ISERD_CEPH_ID_MAX];
	uint8_t client[256]; /* the address of the client that has opened it */
};

/* In bytes. */
struct iserd_image_range {
	uint64_t offset, length;
};

/* A message from a gateway, which waits for its acknowledgement. */
struct iserd_ceph_notice {
	uint64_t id, cookie;
};
