/* iserd declares Ceph's functions itself, so that it builds without them. Here they meet Ceph's own headers.
 */
#include <rbd/librbd.h>

#include "ceph/library.h"
#include "support/check.h"

#define SAME_TYPE(name, ...)                                                                                 \
	_Static_assert(__builtin_types_compatible_p(__typeof__(&(name)), __typeof__(ceph.name)), #name);
CEPH_FUNCTIONS(SAME_TYPE)

#define SAME_FIELD(theirs, their_field, ours, our_field)                                                     \
	_Static_assert(sizeof(theirs) == sizeof(ours) &&                                                     \
			       offsetof(theirs, their_field) == offsetof(ours, our_field),                   \
		       #our_field)
SAME_FIELD(rbd_image_watcher_t, addr, struct ceph_watcher, address);
SAME_FIELD(rbd_config_option_t, name, struct ceph_option, name);
SAME_FIELD(rbd_config_option_t, value, struct ceph_option, value);
SAME_FIELD(struct notify_ack_t, payload, struct ceph_ack, payload);
SAME_FIELD(struct notify_ack_t, payload_len, struct ceph_ack, length);

static void constants_are_cephs(void **state)
{
	(void)state;
	assert_int_equal(CEPH_FEATURE_EXCLUSIVE_LOCK, RBD_FEATURE_EXCLUSIVE_LOCK);
	assert_int_equal(CEPH_LOCK_EXCLUSIVE, RBD_LOCK_MODE_EXCLUSIVE);
	assert_int_equal(CEPH_ZEROES_ALLOCATED, RBD_WRITE_ZEROES_FLAG_THICK_PROVISION);
	assert_int_equal(CEPH_COMPARE_EQUAL, LIBRADOS_CMPXATTR_OP_EQ);
	assert_int_equal(CEPH_CREATE_IF_MISSING, LIBRADOS_CREATE_IDEMPOTENT);
}

int main(void)
{
	const struct CMUnitTest tests[] = {cmocka_unit_test(constants_are_cephs)};
	return cmocka_run_group_tests(tests, NULL, NULL);
}
