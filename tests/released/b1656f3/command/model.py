from likelihood_engine import gw


def model(p, s):
    mass = s["mass_1_source"]
    masses = gw.power_law(mass, -p["alpha"], 4.0, 100.0) + gw.taper(mass, 4.0, 6.0)
    ratios = gw.power_law(s["mass_ratio"], 1.0, 0.0, 1.0)
    return masses + ratios + gw.redshift_power_law(s["redshift"], 2.0, z_max=2.3)
