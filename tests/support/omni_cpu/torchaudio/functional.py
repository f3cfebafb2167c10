melscale_fbanks = None
