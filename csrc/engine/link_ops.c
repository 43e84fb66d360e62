/* What the control plane tells a link about its target. */
#include "engine/peer_ops.h"

void op_link_set_listed_luns(struct call *call, struct scsi_link *link, const uint32_t *count)
{
	scsi_link_set_listed_luns(link, *count);
	reply_link_set_listed_luns(call);
}

void op_link_doubt_luns(struct call *call, struct scsi_link *link)
{
	scsi_link_doubt_luns(link);
	reply_link_doubt_luns(call);
}
